kind: typical # Medusa's lossy rule: accept x if p(x) > min(threshold, alpha * exp(-entropy))
threshold: null # null is 0.09
alpha: null # null is 0.3
