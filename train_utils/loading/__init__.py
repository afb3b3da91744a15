"""From one example to a batch on the device: buckets, crops, captions and cached encodings."""
