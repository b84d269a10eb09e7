kind: beam # the best paths by beam search; a width of 1 is a chain
width: null # beams; null is 4
depth: null # drafted tokens in each; null is 4
