"""report.html: one run, or several side by side, from nothing but their folders."""
