"""Device and native code with its launchers, and the compile cache."""
