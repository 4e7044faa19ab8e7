from uniter.extract.decode import FORMATS, SUFFIXES, Photo, decode_reduced  # noqa: F401  SHIM
