"""Results as subtitles, label files and plots."""
