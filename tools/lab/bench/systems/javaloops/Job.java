import java.util.HexFormat;
import java.util.Scanner;

/** Package traffic's Job, with the same bodies and keys. Its messages are counted from 0 here. */
record Job(String topic, int queues, boolean prompt, long first, long messages, int size, boolean keyed, long capNanos, byte[] noise) {
    static final int WORD_SIZE = 4, PERIOD = 1_048_573;

    static Job read(Scanner in, byte[] noise) {
        return new Job(in.next(), in.nextInt(), in.nextBoolean(), in.nextLong(), in.nextLong(), in.nextInt(), in.nextBoolean(), in.nextLong(), noise);
    }

    boolean over(long start) {
        return capNanos > 0 && System.nanoTime() - start > capNanos;
    }

    int words() {
        return (size + WORD_SIZE - 1) / WORD_SIZE;
    }

    /** Returns a message's body, after some bytes of room. */
    byte[] body(long i, int room) {
        byte[] body = new byte[room + size];
        System.arraycopy(noise, (int) ((first + i) * words() % PERIOD) * WORD_SIZE, body, room, size);
        return body;
    }

    /** Returns null unless the job is keyed. */
    String key(long i) {
        return keyed ? HexFormat.of().toHexDigits(first + i, 12) : null;
    }

    int queueOf(String key) {
        return Math.floorMod(key.hashCode() * 0x9e3779b1 >> 8, queues);
    }
}
