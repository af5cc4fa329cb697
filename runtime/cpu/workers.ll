; The part of the thread pool that runs without Python. `workers.py` explains it, and defines @relax.

; A job is some of a kernel's workgroups.
%Job = type { ptr, ptr, i64, i64 }        ; kernel, arguments, first, count
; Words that different threads write lie 128 bytes apart.
%Pool = type { i64, [15 x i64],           ; 0: how many jobs have been posted
               i64, [15 x i64],           ; 2: the present job's finished workgroups
               ptr, i64, ptr }            ; 4: that job; 5: the threads; 6: a lock that is always held
%Thread = type { i64, i64, [14 x i64],    ; 0: its share's unclaimed workgroups; 1: the share's end
                 i64, ptr, ptr, ptr, ptr } ; 3: asleep; 4: its bed, a lock; 5: scratch; 6: next; 7: pool

declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)

; Run workgroups until none is unclaimed: those of this thread's share first, then the others'.
define internal void @help(ptr %pool, ptr %self) nounwind {
entry:
  %scratch.at = getelementptr %Thread, ptr %self, i32 0, i32 5
  %scratch = load ptr, ptr %scratch.at
  br label %look
look:
  %owner = phi ptr [ %self, %entry ], [ %owner, %claim ], [ %owner, %run ], [ %next, %move ]
  %done = phi i64 [ 0, %entry ], [ %done, %claim ], [ %more, %run ], [ %done, %move ]
  %left = load atomic i64, ptr %owner monotonic, align 8
  %is.empty = icmp eq i64 %left, 0
  br i1 %is.empty, label %move, label %claim
claim:
  %fewer = sub i64 %left, 1
  %swap = cmpxchg ptr %owner, i64 %left, i64 %fewer acquire monotonic
  %is.ours = extractvalue { i64, i1 } %swap, 1
  br i1 %is.ours, label %run, label %look
run:
  ; The job cannot change until this workgroup is reported, so only now is it safe to read.
  %job.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %job = load ptr, ptr %job.at
  %fields = load %Job, ptr %job
  %kernel = extractvalue %Job %fields, 0
  %arguments = extractvalue %Job %fields, 1
  %end.at = getelementptr %Thread, ptr %owner, i32 0, i32 1
  %end = load i64, ptr %end.at
  %workgroup = sub i64 %end, %left
  call void %kernel(ptr %arguments, i64 %workgroup, ptr %scratch)
  %more = add i64 %done, 1
  br label %look
move:
  %next.at = getelementptr %Thread, ptr %owner, i32 0, i32 6
  %next = load ptr, ptr %next.at
  %is.round = icmp eq ptr %next, %self
  br i1 %is.round, label %report, label %look
report:
  %finished.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  atomicrmw add ptr %finished.at, i64 %done release
  ret void
}

; Wake a thread if it is asleep, or about to be.
define internal void @wake(ptr %thread) nounwind {
entry:
  %asleep.at = getelementptr %Thread, ptr %thread, i32 0, i32 3
  %asleep = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %is.asleep = icmp ne i64 %asleep, 0
  br i1 %is.asleep, label %ring, label %return
ring:
  %bed.at = getelementptr %Thread, ptr %thread, i32 0, i32 4
  %bed = load ptr, ptr %bed.at
  call void @PyThread_release_lock(ptr %bed)
  br label %return
return:
  ret void
}

; A worker's whole life: help, watch a short while for the next job, and sleep if none comes.
define void @work(ptr %self) nounwind {
entry:
  %pool.at = getelementptr %Thread, ptr %self, i32 0, i32 7
  %pool = load ptr, ptr %pool.at
  %asleep.at = getelementptr %Thread, ptr %self, i32 0, i32 3
  %bed.at = getelementptr %Thread, ptr %self, i32 0, i32 4
  br label %start
start:
  %seen = load atomic i64, ptr %pool acquire, align 8
  call void @help(ptr %pool, ptr %self)
  br label %watch
watch:
  %spins = phi i64 [ 0, %start ], [ %spun, %pause ]
  %posted = load atomic i64, ptr %pool monotonic, align 8
  %is.old = icmp eq i64 %posted, %seen
  br i1 %is.old, label %pause, label %start
pause:
  %spun = add i64 %spins, 1
  %goes.on = call i1 @relax(i64 %spins)
  br i1 %goes.on, label %watch, label %retire
retire:
  store atomic i64 1, ptr %asleep.at seq_cst, align 8
  %last = load atomic i64, ptr %pool seq_cst, align 8
  %is.quiet = icmp eq i64 %last, %seen
  br i1 %is.quiet, label %sleep, label %missed
missed:
  call void @wake(ptr %self)
  br label %sleep
sleep:
  %bed = load ptr, ptr %bed.at
  call i32 @PyThread_acquire_lock_timed(ptr %bed, i64 -1, i32 0)
  br label %start
}

; Give each thread an even share of a job, and wake as many as there are workgroups.
define internal void @post(ptr %pool, ptr %self, ptr %job, i64 %first, i64 %count) nounwind {
entry:
  %job.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  store ptr %job, ptr %job.at
  %finished.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  store atomic i64 0, ptr %finished.at monotonic, align 8
  %threads.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %threads = load i64, ptr %threads.at
  %is.few = icmp ult i64 %count, %threads
  %shares = select i1 %is.few, i64 %count, i64 %threads
  br label %share
share:
  %owner = phi ptr [ %self, %entry ], [ %next, %share ]
  %number = phi i64 [ 1, %entry ], [ %following, %share ]
  %given = phi i64 [ 0, %entry ], [ %reach, %share ]
  %scaled = mul i64 %count, %number
  %reach = udiv i64 %scaled, %shares
  %end = add i64 %first, %reach
  %end.at = getelementptr %Thread, ptr %owner, i32 0, i32 1
  store i64 %end, ptr %end.at
  %length = sub i64 %reach, %given
  store atomic i64 %length, ptr %owner release, align 8
  %next.at = getelementptr %Thread, ptr %owner, i32 0, i32 6
  %next = load ptr, ptr %next.at
  %following = add i64 %number, 1
  %is.last = icmp eq i64 %number, %shares
  br i1 %is.last, label %announce, label %share
announce:
  atomicrmw add ptr %pool, i64 1 seq_cst
  br label %rouse
rouse:
  %sleeper = phi ptr [ %self, %announce ], [ %neighbour, %rouse ]
  call void @wake(ptr %sleeper)
  %neighbour.at = getelementptr %Thread, ptr %sleeper, i32 0, i32 6
  %neighbour = load ptr, ptr %neighbour.at
  %is.all = icmp eq ptr %sleeper, %owner
  br i1 %is.all, label %return, label %rouse
return:
  ret void
}

; Run the jobs from %begin up to %stop in order, as the thread %self. There is at least one.
define void @run(ptr %self, ptr %begin, ptr %stop) nounwind {
entry:
  %pool.at = getelementptr %Thread, ptr %self, i32 0, i32 7
  %pool = load ptr, ptr %pool.at
  %finished.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  br label %start
start:
  %job = phi ptr [ %begin, %entry ], [ %next, %advance ]
  %fields = load %Job, ptr %job
  %first = extractvalue %Job %fields, 2
  %count = extractvalue %Job %fields, 3
  %is.single = icmp eq i64 %count, 1
  br i1 %is.single, label %alone, label %together
alone:
  %kernel = extractvalue %Job %fields, 0
  %arguments = extractvalue %Job %fields, 1
  %scratch.at = getelementptr %Thread, ptr %self, i32 0, i32 5
  %scratch = load ptr, ptr %scratch.at
  call void %kernel(ptr %arguments, i64 %first, ptr %scratch)
  br label %advance
together:
  call void @post(ptr %pool, ptr %self, ptr %job, i64 %first, i64 %count)
  call void @help(ptr %pool, ptr %self)
  br label %wait
wait:
  %spins = phi i64 [ 0, %together ], [ %spun, %pause ], [ %spun, %nap ]
  %finished = load atomic i64, ptr %finished.at acquire, align 8
  %is.done = icmp eq i64 %finished, %count
  br i1 %is.done, label %advance, label %pause
pause:
  %spun = add i64 %spins, 1
  %goes.on = call i1 @relax(i64 %spins)
  br i1 %goes.on, label %wait, label %nap
nap:
  ; The thread that is late may need this core.
  %held.at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %held = load ptr, ptr %held.at
  call i32 @PyThread_acquire_lock_timed(ptr %held, i64 20, i32 0)
  br label %wait
advance:
  %next = getelementptr %Job, ptr %job, i32 1
  %is.last = icmp eq ptr %next, %stop
  br i1 %is.last, label %return, label %start
return:
  ret void
}
