"""Any model that OpenVINO reads: tensors in, tensors out."""
