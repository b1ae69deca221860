"""Names this release. Every layer may import it, which is not so of the package itself."""

__version__ = "0.1.0"
