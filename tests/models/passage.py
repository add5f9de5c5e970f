"""A text that no model has seen, so that its tokens are far from certain."""

PASSAGE = """\
The road over the pass was too steep for carts, so everything that the valley sold went out on the backs of horses. A \
train was usually twelve to twenty animals, led by a mare with bells on her collar. Each carried two panniers, and the \
driver weighed them against each other before dawn, because a load that leaned to one side would rub a sore within the \
hour. Wool and lead went east; salt, coal and the occasional letter came back.

In the wet spring of 1743 the bridge at Harrow Beck fell in. The parish argued for two years about who should pay, and \
meanwhile the trains went round by the ford, which added 7 miles to a journey of 31. One carrier, Ellen Marsh, kept \
accounts. At 3 pence a mile for each of her 14 horses, she reckoned that the detour cost her 294 pence a trip.

Today we would write her sum like this:

def detour_cost(miles, horses, rate=3):
    return miles * horses * rate

Question: Why did the drivers weigh the panniers?
Answer: An uneven load would hurt the horse.

When the new bridge was finished at last, its walls were built very low, so that"""
