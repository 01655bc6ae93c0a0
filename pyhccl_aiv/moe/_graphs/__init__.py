"""What to compute: topologies, operator graphs, task kinds and the standard MoE-FFN graphs."""
