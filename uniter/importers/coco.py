from uniter.data.annotations import CocoImages, is_coco, name_and_size  # noqa: F401  SHIM
