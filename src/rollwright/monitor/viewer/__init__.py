"""`rollwright view`: a page that shows runs, live or finished. It only reads their folders.

server         Serves the page and the answers on loopback.
page           The page's HTML and content policy, and the export of it all as one file.
sample         Chooses the episodes of an export.
run            One run: its state, and the answers to what the page asks.
follower       Keeps up with a journal that may be growing.
curves         Follows the steps, evaluations, starts and stops, and reads no episode.
starts         The settings and digests of each start.
timeline       The episodes and the learner's work in a window of time.
episodes       An index of episodes and their attempts, which follows the journal.
episode_pages  Answers what the Episodes tab asks, and gives an export the same.
listing        The list of episodes: filters, order and search.
transcripts    An episode as the page shows it.
branches       What each turn's prompt keeps of an earlier one, drops and adds.
tokens         The exact tokens of replies and prompts, as text.
images         Images, as PNG or JPEG.
static/        The page's scripts and styles, as they are served. app.js maps them.
"""
