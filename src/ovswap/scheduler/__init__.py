"""Decides which models are in memory. Events and a clock reading go in; commands come out.

The rules:

- A running request holds its model. So does a waiting one, unless an older request is overdue.
- Memory is reserved before a load or a wake, and counted until the process has given it back.
- Requests for a resident model go ahead of others, until one of those has waited `max_wait`.
  Then its victims are drained, and overdue models go oldest first.
- Idle time goes to spilling and prewarming, which never cost another model its process.
- It also goes to the model that is likely to be next, where that is expected to save waiting.
- A model parks on a GPU or NPU only until that proves worse than unloading it.
"""
