#!/usr/bin/perl
# The image has no mount(8) or umount(8). This is as much of both as pjdfstest uses.
use strict;

my ($SYS_MOUNT, $SYS_UMOUNT2) = (165, 166);
my %FLAGS = ('remount,ro' => 33, 'remount,rw' => 32, '--bind' => 4096);

my $target = pop;
exit !!syscall($SYS_UMOUNT2, $target, 0) if $0 =~ /umount$/;
shift if $ARGV[0] eq '-o';
my ($flags, $source) = ($FLAGS{ $ARGV[0] } // die("unknown option $ARGV[0]"), $ARGV[1] // 'none');
syscall($SYS_MOUNT, $source, $target, 0, $flags, 0) == 0 or die $!;
