kind: best_first # the nodes whose paths are the likeliest to be accepted
nodes: null # with the root; null is 16 on a CPU and 64 on a GPU
width: null # nodes expanded at each depth; null suits the node count
depth: null # the most drafted tokens on a path; likewise
min_confidence: null # stop at a depth that is less likely to be reached; then depth's null is 15
