; The runner: how threads share a stage, with no pool of their own and no barriers.
;
; Every thread runs the stage's whole table, which table.py describes. At each launch it claims
; tasks from counters until none are left, then waits until all of them are finished. So any
; number of threads can take part, one that starts late merely catches up, and a slow core takes
; fewer tasks. Names in capitals are filled in from table.py, and system.py defines @pause, @yield
; and @now.

declare i64 @llvm.smax.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)

; Return once the counter has reached `count`.
define internal void @await(ptr %counter, i64 %count) {
entry:
  br label %look
look:
  %spins = phi i64 [ 0, %entry ], [ %more, %wait ], [ %more, %yield ]
  %reached = load atomic i64, ptr %counter acquire, align 8
  %is_over = icmp sge i64 %reached, %count
  br i1 %is_over, label %over, label %wait
wait:
  call void @pause()
  %more = add i64 %spins, 1
  ; After a while, assume that the thread we wait for needs this core.
  %is_long = icmp ugt i64 %spins, 4096
  br i1 %is_long, label %yield, label %look
yield:
  call void @yield()
  br label %look
over:
  ret void
}

; Add the nanoseconds since `clock` to `timer`, and reset the clock.
define internal void @lap(ptr %clock, ptr %timer) {
  %now = call i64 @now()
  %then = atomicrmw xchg ptr %clock, i64 %now monotonic
  %elapsed = sub i64 %now, %then
  atomicrmw add ptr %timer, i64 %elapsed monotonic
  ret void
}

; The tasks from `first` to `stop`. `call` lists a kernel's trampoline, and then what that reads.
define internal void @run_tasks(i64 %first, i64 %stop, ptr %registers, ptr %call) {
entry:
  %number = load i32, ptr %call
  %place = getelementptr i64, ptr %registers, i32 %number
  %trampoline = load ptr, ptr %place
  br label %test
test:
  %task = phi i64 [ %first, %entry ], [ %next, %run ]
  %is_left = icmp slt i64 %task, %stop
  br i1 %is_left, label %run, label %over
run:
  call void %trampoline(i64 %task, ptr %registers, ptr %call)
  %next = add i64 %task, 1
  br label %test
over:
  ret void
}

; Claim and run the tasks from `start` to `end` that no other thread has. `counter` counts those
; claimed. A claim passes a cache line between cores, which can take longer than a task. So it is for
; one in `shares` of those left. Returns how many it ran.
define internal i64 @drain(i64 %start, i64 %end, i64 %shares, ptr %counter, ptr %registers, ptr %call) {
entry:
  %seen = load atomic i64, ptr %counter monotonic, align 8
  %resumed = add i64 %start, %seen
  br label %test
test:
  %taken = phi i64 [ %resumed, %entry ], [ %stop, %run ]
  %count = phi i64 [ 0, %entry ], [ %more, %run ]
  %left = sub i64 %end, %taken
  %is_left = icmp sgt i64 %left, 0
  br i1 %is_left, label %claim, label %over
claim:
  %share = sdiv i64 %left, %shares
  %wanted = call i64 @llvm.smax.i64(i64 %share, i64 1)
  %claimed = atomicrmw add ptr %counter, i64 %wanted monotonic
  %first = add i64 %start, %claimed
  %is_real = icmp slt i64 %first, %end
  br i1 %is_real, label %run, label %over
run:
  %last = add i64 %first, %wanted
  %stop = call i64 @llvm.smin.i64(i64 %last, i64 %end)
  call void @run_tasks(i64 %first, i64 %stop, ptr %registers, ptr %call)
  %done = sub i64 %stop, %first
  %more = add i64 %count, %done
  br label %test
over:
  ret i64 %count
}

; The tasks are cut into up to seven ranges, and a thread starts on its own. Neighbouring kernels
; mostly walk their tensors alike, so it finds in its cache what it has just written. Then it helps
; with the others. A queue is a zeroed cache line: each range's counter, and the tasks finished.
define internal void @share_tasks(i64 %tasks, i64 %shares, i64 %thread, ptr %queue, ptr %registers,
                                  ptr %call) {
entry:
  %threads = sdiv i64 %shares, 4  ; as in table.py
  %ranges = call i64 @llvm.smin.i64(i64 %threads, i64 7)
  %own_shares = sdiv i64 %shares, %ranges
  %round = add i64 %thread, %ranges
  br label %visit
visit:
  %turn = phi i64 [ %thread, %entry ], [ %next, %visit ]
  %count = phi i64 [ 0, %entry ], [ %more, %visit ]
  %range = urem i64 %turn, %ranges
  %below = mul i64 %range, %tasks
  %above = add i64 %below, %tasks
  %start = sdiv i64 %below, %ranges
  %end = sdiv i64 %above, %ranges
  %counter = getelementptr i64, ptr %queue, i64 %range
  %done = call i64 @drain(i64 %start, i64 %end, i64 %own_shares, ptr %counter, ptr %registers, ptr %call)
  %more = add i64 %count, %done
  %next = add i64 %turn, 1
  %is_round = icmp eq i64 %next, %round
  br i1 %is_round, label %wait, label %visit
wait:
  %finished = getelementptr i64, ptr %queue, i64 7
  atomicrmw add ptr %finished, i64 %more release
  call void @await(ptr %finished, i64 %tasks)
  ret void
}

; Each thread has `own_bytes` of memory, which start with its registers and its scratch buffers.
define i64 @pullback_run(ptr %frame, ptr %table, ptr %initial, i64 %register_bytes,
                         i64 %padded_bytes, i64 %own_bytes) {
entry:
  %joined = getelementptr i64, ptr %frame, i64 $JOINED
  %clock = getelementptr i64, ptr %frame, i64 $CLOCK
  %distance_word = getelementptr i64, ptr %frame, i64 $SCRATCH
  %thread = atomicrmw add ptr %joined, i64 1 monotonic
  %distance = load i64, ptr %distance_word
  %before = mul i64 %thread, %own_bytes
  %offset = add i64 %distance, %before
  %registers = getelementptr i8, ptr %frame, i64 %offset
  %scratch = getelementptr i8, ptr %registers, i64 %register_bytes
  call void @llvm.memcpy.p0.p0.i64(ptr %registers, ptr %initial, i64 %register_bytes, i1 false)
  ; Integers left by another stage would read as subnormals, which are slow. NaN is not.
  call void @llvm.memset.p0.i64(ptr %scratch, i8 255, i64 %padded_bytes, i1 false)
  %frame_word = ptrtoint ptr %frame to i64
  %scratch_word = ptrtoint ptr %scratch to i64
  %with_frame = insertvalue [3 x i64] poison, i64 %frame_word, 0
  %with_scratch = insertvalue [3 x i64] %with_frame, i64 %scratch_word, 1
  %given = insertvalue [3 x i64] %with_scratch, i64 %thread, 2
  store [3 x i64] %given, ptr %registers
  %start_time = load atomic i64, ptr %clock monotonic, align 8
  %is_profiled = icmp ne i64 %start_time, 0
  %is_first = icmp eq i64 %thread, 0
  %keeps_time = and i1 %is_profiled, %is_first
  br label %fetch
fetch:
  %at = phi ptr [ %table, %entry ], [ %next, %continue ], [ %target, %branch ]
  %head = load [6 x i32], ptr %at
  %operation = extractvalue [6 x i32] %head, 0
  %length = extractvalue [6 x i32] %head, 1
  %w_number = extractvalue [6 x i32] %head, 2
  %x_number = extractvalue [6 x i32] %head, 3
  %y_number = extractvalue [6 x i32] %head, 4
  %z_number = extractvalue [6 x i32] %head, 5
  %w_place = getelementptr i64, ptr %registers, i32 %w_number
  %x_place = getelementptr i64, ptr %registers, i32 %x_number
  %y_place = getelementptr i64, ptr %registers, i32 %y_number
  %z_place = getelementptr i64, ptr %registers, i32 %z_number
  %w = load i64, ptr %w_place
  %x = load i64, ptr %x_place
  %y = load i64, ptr %y_place
  %z = load i64, ptr %z_place
  %base = inttoptr i64 %x to ptr
  %address = getelementptr i8, ptr %base, i64 %y
  %next = getelementptr i32, ptr %at, i32 %length
  %call = getelementptr i32, ptr %at, i64 6
  switch i32 %operation, label %return [
    i32 $MULTIPLY_ADD, label %multiply_add  i32 $MIN, label %min  i32 $MAX, label %max
    i32 $DIVIDE, label %divide  i32 $LOAD, label %load  i32 $INCREMENT, label %increment
    i32 $AGREE, label %agree  i32 $BRANCH, label %branch  i32 $AWAIT, label %await
    i32 $LAUNCH, label %launch ]
multiply_add:
  %product = mul i64 %y, %z
  %sum = add i64 %x, %product
  br label %assign
min:
  %lesser = call i64 @llvm.smin.i64(i64 %x, i64 %y)
  br label %assign
max:
  %greater = call i64 @llvm.smax.i64(i64 %x, i64 %y)
  br label %assign
divide:
  %is_positive = icmp sgt i64 %y, 0
  br i1 %is_positive, label %round_down, label %assign
round_down:
  %truncated = sdiv i64 %x, %y
  %rest = srem i64 %x, %y
  %sign = ashr i64 %rest, 63
  %quotient = add i64 %truncated, %sign
  br label %assign
load:
  %loaded = load i64, ptr %address
  br label %assign
increment:
  %counted = atomicrmw add ptr %address, i64 1 release
  br label %assign
agree:
  %exchanged = cmpxchg ptr %address, i64 0, i64 %z acq_rel acquire
  %former = extractvalue { i64, i1 } %exchanged, 0
  %is_ours = extractvalue { i64, i1 } %exchanged, 1
  %agreed = select i1 %is_ours, i64 %z, i64 %former
  br label %assign
assign:
  %result = phi i64 [ %sum, %multiply_add ], [ %lesser, %min ], [ %greater, %max ], [ 0, %divide ],
                    [ %quotient, %round_down ], [ %loaded, %load ], [ %counted, %increment ],
                    [ %agreed, %agree ]
  store i64 %result, ptr %w_place
  br label %continue
branch:
  %target = getelementptr i32, ptr %table, i64 %w
  %is_less = icmp slt i64 %x, %y
  br i1 %is_less, label %continue, label %fetch
await:
  call void @await(ptr %address, i64 %w)
  br label %waited
launch:
  %is_alone = icmp eq i64 %y, 0
  br i1 %is_alone, label %alone, label %shared
alone:
  call void @run_tasks(i64 0, i64 %w, ptr %registers, ptr %call)
  br label %waited
shared:
  call void @share_tasks(i64 %w, i64 %y, i64 %thread, ptr %base, ptr %registers, ptr %call)
  br label %waited
waited:
  br i1 %keeps_time, label %time, label %continue
time:
  %timer = getelementptr i64, ptr %frame, i64 %z
  call void @lap(ptr %clock, ptr %timer)
  br label %continue
continue:
  br label %fetch
return:
  ret i64 0
}
