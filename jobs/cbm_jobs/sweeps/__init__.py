"""`cbm sweep`: expands a grid into trials, trains them, and chooses the best. `cbm reproduce` trains its runs here too.

A *point* is one combination of the grid's values, for one recipe. A *trial* trains one point with one seed.
"""
