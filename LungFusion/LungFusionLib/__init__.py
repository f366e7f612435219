"""Code that the four Slicer modules share.

Slicer runs every module file at startup, so those import only `ui`, `jobs` and `runs` at the top.
`scene` and `worker` load SimpleITK and the core, and are imported when a task starts.
"""
