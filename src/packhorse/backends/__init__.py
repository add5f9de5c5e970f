"""The ops that models are written over, and the back ends that run them."""
