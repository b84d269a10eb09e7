kind: exact # plain decoding's tokens under the same seed
_target_: null # a drafthead.Verifier in place of kind; any further keys are its options
