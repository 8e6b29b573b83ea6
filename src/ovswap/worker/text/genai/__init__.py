"""The text engines that run on OpenVINO GenAI's pipelines."""
