"""KServe's v1 protocol, and the Open Inference Protocol over REST and gRPC."""
