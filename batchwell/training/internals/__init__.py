"""The one package that relies on Lightning's internals: for exact resume, signals and `self.log`."""
