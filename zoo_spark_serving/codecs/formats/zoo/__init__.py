"""The formats of Analytics Zoo Cluster Serving."""
