# A task's image, as an evaluation has one for each: a repository with a failing test.
FROM keiki/python
WORKDIR /testbed
COPY project .
RUN echo __pycache__ >.gitignore && git init --quiet && git add . \
    && git -c user.name=task -c user.email=task@localhost commit --quiet --message 'The task'
