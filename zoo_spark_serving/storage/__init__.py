"""Files on any filesystem: this machine's, Hadoop's where a JVM runs, and pyarrow's elsewhere."""
