"""OpenVINO Model Server's command line, config.json and graph.pbtxt."""
