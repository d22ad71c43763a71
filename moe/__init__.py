"""Reserved for the mixture-of-experts layer; it exports nothing."""
