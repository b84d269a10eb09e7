kind: auto # best_first, sized for each call: a tuned tree, or the fastest by a cost model
nodes: null # setting any of these four fixes the tree, as best_first does
width: null
depth: null
min_confidence: null
