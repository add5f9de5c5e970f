"""An LLM server for large mixture-of-experts, long-context models on tight memory.

The command line and the HTTP routes are the public interface. Every module below this one is internal.
"""

from importlib.metadata import version

__version__ = version("packhorse")
__all__ = ["__version__"]
