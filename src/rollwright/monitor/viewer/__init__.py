"""`rollwright view`: a page that shows runs, live or finished. It only reads their folders.

follower   Keeps up with a journal that may be growing.
episodes   An index that follows the journal; the list of episodes, their transcripts and their images.
episode_pages  Answers what the Episodes tab asks, and gives an export the same.
run        One run: its curves and timeline, and the answers to all that the page asks.
page       The page's HTML and content policy, and the export of it all as one file.
server     Serves the page and the answers on loopback.
static/    The page's scripts and styles.
"""
