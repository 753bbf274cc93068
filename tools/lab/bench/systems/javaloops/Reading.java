import java.nio.charset.StandardCharsets;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.ToIntFunction;
import java.util.zip.CRC32C;

/** Tallies messages as package traffic does, until it has as many as its job. Any thread may call it. */
final class Reading {
    final Order order;
    private final long messages;
    private final ToIntFunction<byte[]> unstamp;
    private final AtomicLong tally = new AtomicLong();
    private final CompletableFuture<Long> done = new CompletableFuture<>();

    /** Unstamp sees each body, and returns how many of its first bytes are a stamp. */
    Reading(Job job, ToIntFunction<byte[]> unstamp) {
        order = new Order(job);
        messages = job.messages();
        this.unstamp = unstamp;
    }

    /** Returns the tally of a queue's next message, for add. The key may be null. */
    long tallyOf(int queue, String key, byte[] body) {
        int from = unstamp.applyAsInt(body);
        order.add(queue, body, from);
        CRC32C sum = new CRC32C();
        sum.update(body, from, body.length - from);
        if (key != null) {
            sum.update(key.getBytes(StandardCharsets.ISO_8859_1));
        }
        return sum.getValue() << 32 | 1;
    }

    /** Takes a tally, or the sum of several. */
    void add(long more) {
        if (count(tally.addAndGet(more)) >= messages) {
            done.complete(tally.get());
        }
    }

    void fail(Throwable e) {
        done.completeExceptionally(e);
    }

    boolean isDone() {
        return done.isDone();
    }

    /** Returns the tally, which is short if nothing came for a while. */
    long await() throws Exception {
        while (true) {
            long before = tally.get();
            try {
                return done.get(Client.PATIENCE_MS, TimeUnit.MILLISECONDS);
            } catch (TimeoutException e) {
                if (tally.get() == before) {
                    done.complete(before);
                }
            }
        }
    }

    static long count(long tally) {
        return tally & 0xffffffffL;
    }
}
