"""`check_drafter`, the conformance test for a drafter."""
