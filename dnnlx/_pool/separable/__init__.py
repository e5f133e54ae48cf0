"""Wide windows at a stride of 1, one axis at a time, in steps that grow with the logarithm of their size.

A task stages a padded box, as a convolution does, and sees it as one flat array in which each axis is a distance. A few
passes of the transform kernel widen the windows. They also run over the elements between rows, where dy is zero and
other values are never used.

Staging turns the cells that these passes cannot serve into Inf. A task that finds one gives up, and the call starts
again in another way.

    passes.py   the passes over one box, and their places in scratch memory
    plan.py     chooses the boxes, and says how they are staged
    tasks.pyx   runs them
"""
