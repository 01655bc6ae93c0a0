"""Token dispatch and combine, with the transport and descriptor exchange that `ExpertLayer` shares."""
