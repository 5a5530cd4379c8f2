"""report.html: one page about a run that needs no other file, script or network."""
