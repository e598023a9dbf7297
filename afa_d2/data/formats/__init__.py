"""Dataset directories: detection proposes a manifest, and the manifest is read."""
