"""From an environment's steps to episodes in a corpus.

An `EpisodeBuffer` copies steps and hands them on in blocks, and an `Assembler` turns those into an episode. `collect`
writes that episode itself. The recorders pass their blocks to a `Session`, whose threads encode, spool and commit them.
A take is one episode while it is recorded, which the user may still judge or discard.
"""
