kind: beam # of one beam: what a serving engine verifies
width: 1
depth: null # drafted tokens; null is 4
