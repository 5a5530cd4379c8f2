"""The method as Choudhuri et al. give it: networks, losses, and equations 10 to 16 as a labeller."""
