kind: auto # best_first, with fewer nodes for a larger batch or a longer text
nodes: null # setting any of these three fixes the tree, as best_first does
width: null
depth: null
