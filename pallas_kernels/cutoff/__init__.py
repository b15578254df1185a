"""The sampler's search for where a row's best values end."""
