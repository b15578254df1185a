"""The merge of paged attention's splits."""
