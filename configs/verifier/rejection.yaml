kind: rejection # rejection sampling of drafts that the head samples; lossless
