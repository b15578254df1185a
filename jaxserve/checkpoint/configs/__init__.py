"""A checkpoint's config files, read into frozen records, with one reader for each family."""
