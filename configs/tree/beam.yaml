kind: beam
width: null # beams; null is 4
depth: null # drafted tokens in each; null is 4
