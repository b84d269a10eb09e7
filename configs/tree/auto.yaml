kind: auto # best_first, with the sizes that are expected to be fastest for each call
nodes: null # setting any of these three fixes the tree, as best_first does
width: null
depth: null
