"""Analyze a chat template by rendering sample conversations, to build its `TemplateProfile`.

A template has to write past calls and reasoning in the way that its model does, so it already
holds everything that a parser needs. No module here knows a model's family or name.
"""
