"""Images, audio and video that lie in files of their own, and are embedded in the samples."""
