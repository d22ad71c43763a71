"""Memory that the ranks of one host share, and how they find each other."""
