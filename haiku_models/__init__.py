"""An experiment harness on dm-haiku and jaxline.

Importing this package loads nothing heavy: take what you need with
`from haiku_models import nets, platform`.
"""

__version__ = "0.1.0"
