; How threads share a stage, with no pool of their own and no barriers.
;
; Every thread runs the whole stage. At each launch it claims tasks from a counter until none are
; left, then waits until all of them are finished. So any number of threads can take part, one
; that starts late merely catches up, and a slow core takes fewer tasks.
;
; A queue is three zeroed words: the tasks claimed, the tasks finished, and the best pace.

declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare i64 @llvm.smax.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @pullback_stage(ptr)

; A number for the calling thread, which selects its scratch memory.
define i64 @pullback_join(ptr %threads) {
  %number = atomicrmw add ptr %threads, i64 1 monotonic
  ret i64 %number
}

; Count tasks as finished, and return how many were before.
define i64 @pullback_report(ptr %queue, i64 %done) {
  %finished = getelementptr i64, ptr %queue, i64 1
  %before = atomicrmw add ptr %finished, i64 %done release
  ret i64 %before
}

; Return -1 once that many tasks are finished.
define i64 @pullback_await(ptr %queue, i64 %tasks) {
entry:
  %finished = getelementptr i64, ptr %queue, i64 1
  br label %look
look:
  %spins = phi i64 [ 0, %entry ], [ %more, %wait ], [ %more, %yield ]
  %count = load atomic i64, ptr %finished acquire, align 8
  %is_over = icmp sge i64 %count, %tasks
  br i1 %is_over, label %over, label %wait
wait:
  call void @SPIN_HINT
  %more = add i64 %spins, 1
  ; After a while, assume that the thread we wait for needs this core.
  %is_long = icmp ugt i64 %spins, 4096
  br i1 %is_long, label %yield, label %look
yield:
  %ignored = call i32 @sched_yield()
  br label %look
over:
  ret i64 -1
}

; Add the nanoseconds since `clock`, for that many threads, to `timer`, and reset the clock.
define i64 @pullback_lap(ptr %clock, ptr %timer, i64 %threads) {
  %time = alloca [2 x i64]
  ; 1 is CLOCK_MONOTONIC.
  %ignored = call i32 @clock_gettime(i32 1, ptr %time)
  %seconds = load i64, ptr %time
  %second_word = getelementptr i64, ptr %time, i64 1
  %fraction = load i64, ptr %second_word
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  %then = atomicrmw xchg ptr %clock, i64 %now monotonic
  %elapsed = sub i64 %now, %then
  %spent = mul i64 %elapsed, %threads
  %before = atomicrmw add ptr %timer, i64 %spent monotonic
  ret i64 %spent
}

; Claim a run of that many tasks, or what is left, and return the first. If none is left, return -1
; once all are finished. The words after the thread's clock hold its run.
define i64 @pullback_claim(ptr %own, ptr %queue, i64 %tasks, i64 %wanted) {
entry:
  %task = atomicrmw add ptr %queue, i64 %wanted monotonic
  %is_real = icmp slt i64 %task, %tasks
  br i1 %is_real, label %claimed, label %wait
claimed:
  %end = add i64 %task, %wanted
  %real_end = call i64 @llvm.smin.i64(i64 %end, i64 %tasks)
  %run_start = getelementptr i64, ptr %own, i64 1
  %run_stop = getelementptr i64, ptr %own, i64 2
  store i64 %task, ptr %run_start
  store i64 %real_end, ptr %run_stop
  ret i64 %task
wait:
  %none = call i64 @pullback_await(ptr %queue, i64 %tasks)
  ret i64 %none
}

; Count the thread's run as finished. Whoever finishes the last run takes the time.
define i64 @pullback_finish(ptr %own, ptr %queue, i64 %tasks, ptr %clock, ptr %timer, i64 %threads) {
entry:
  %run_start = getelementptr i64, ptr %own, i64 1
  %run_stop = getelementptr i64, ptr %own, i64 2
  %start = load i64, ptr %run_start
  %stop = load i64, ptr %run_stop
  %done = sub i64 %stop, %start
  %before = call i64 @pullback_report(ptr %queue, i64 %done)
  %finished = add i64 %before, %done
  %was_last = icmp eq i64 %finished, %tasks
  br i1 %was_last, label %stamp, label %over
stamp:
  %spent = call i64 @pullback_lap(ptr %clock, ptr %timer, i64 %threads)
  br label %over
over:
  ret i64 %done
}

; The calling thread's next task, or -1 once every task of the launch is finished. `previous` is the
; task that it has just done, or -1 at the start.
;
; A claim passes a cache line between cores, which can take longer than a task. So it is for a run of
; tasks, one in `shares` of those that are left.
define i64 @pullback_next(i64 %previous, i64 %shares, ptr %own, ptr %queue, i64 %tasks,
                          ptr %clock, ptr %timer, i64 %threads) {
entry:
  %following = add i64 %previous, 1
  %is_start = icmp slt i64 %previous, 0
  br i1 %is_start, label %claim, label %within
within:
  %run_stop = getelementptr i64, ptr %own, i64 2
  %stop = load i64, ptr %run_stop
  %goes_on = icmp slt i64 %following, %stop
  br i1 %goes_on, label %go_on, label %finish
go_on:
  ret i64 %following
finish:
  %done = call i64 @pullback_finish(ptr %own, ptr %queue, i64 %tasks, ptr %clock, ptr %timer,
                                    i64 %threads)
  br label %claim
claim:
  %left = sub i64 %tasks, %following
  %share = sdiv i64 %left, %shares
  %wanted = call i64 @llvm.smax.i64(i64 %share, i64 1)
  %task = call i64 @pullback_claim(ptr %own, ptr %queue, i64 %tasks, i64 %wanted)
  ret i64 %task
}

; How many tasks this thread does in the time that the fastest takes for `most`, but at least half
; of those. It has just been busy for that many nanoseconds with `done` tasks.
define i64 @pullback_pace(ptr %queue, i64 %busy, i64 %done, i64 %most) {
  %scaled = mul i64 %busy, %most
  %measured = sdiv i64 %scaled, %done
  %own = call i64 @llvm.smax.i64(i64 %measured, i64 1)
  %record = getelementptr i64, ptr %queue, i64 2
  %known = load atomic i64, ptr %record monotonic, align 8
  %is_first = icmp eq i64 %known, 0
  %other = select i1 %is_first, i64 %own, i64 %known
  ; The record fades, since the core that set it may have slowed down.
  %eighth = sdiv i64 %other, 8
  %faded = add i64 %other, %eighth
  %renewed = call i64 @llvm.smin.i64(i64 %faded, i64 %own)
  store atomic i64 %renewed, ptr %record monotonic, align 8
  %best = call i64 @llvm.smin.i64(i64 %other, i64 %own)
  %product = mul i64 %best, %most
  %even = sdiv i64 %product, %own
  %below_half = sdiv i64 %most, 2
  %half = sub i64 %most, %below_half
  %wanted = call i64 @llvm.smax.i64(i64 %even, i64 %half)
  ret i64 %wanted
}

; The loader hands out only functions with TVM's calling convention. This one returns, as an
; integer (type code 1), the address of the stage.
define i32 @__tvm_ffi_stage_address(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  store i64 1, ptr %result
  %value = getelementptr i64, ptr %result, i64 1
  store ptr @pullback_stage, ptr %value
  ret i32 0
}
