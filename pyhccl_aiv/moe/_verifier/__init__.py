"""Proofs about the schedules of a whole job."""
