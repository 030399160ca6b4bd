//! Which of a workspace's files hold secrets, and what a guest sees in their place.
